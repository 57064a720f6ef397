"""Why a case or a result came out as it did, as data: the blame, the excuse and the kind of trouble."""
