import json
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch

from runner import Failure, Skip
from runner.testing import faulty, run_check

transformers = pytest.importorskip("transformers")
from tests.worker.checks.generate import slips  # noqa: E402
from tests.worker.models.architectures import build, save_tokenizer, saved  # noqa: E402

LLAMA, BF16 = transformers.LlamaForCausalLM, torch.bfloat16
SHARP = {"initializer_range": 0.2}  # with the usual 0.02 an untrained model attends to all tokens alike
CODE = "the model's code is at fault"


def generate(spec, **entry):
    return run_check("generate", models={"m": spec}, model="m", **{"dtype": "bf16", "new_tokens": 4} | entry)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved("llama", tmp_path_factory.mktemp("llama"), **SHARP)


@pytest.fixture(scope="module")
def dull_llama(tmp_path_factory):
    return saved("llama", tmp_path_factory.mktemp("dull"))


@pytest.mark.parametrize(("name", "dtype"), [("llama", "fp32"), ("gpt2", "fp16"), ("t5", "bf16"), ("whisper", "bf16")])
def test_a_healthy_model_passes(tmp_path, name, dtype):
    values = generate(saved(name, tmp_path), dtype=dtype)
    assert (values["warnings"], values["too_loose"], values["unchecked_ops"]) == ([], [], {})
    assert (values["first_divergence"], values["same_bits"]) == (None, True)
    assert values.get("prompt_tokens") == (None if name == "whisper" else [600, 7])
    assert list(map(len, values["tokens"])) == [4, 4]
    assert max(values["cache_error"], values["padding_error"], values["error"]) < values["limit"]
    assert values["kl_divergence"] < 1e-3 < values["tokens_per_second"]


def test_the_tokens_are_those_of_greedy_decoding(tmp_path):
    spec = saved("llama", tmp_path, **SHARP) | {"prompts": ["a b c", "c"]}
    save_tokenizer(tmp_path, ["a", "b", "c", *map(str, range(194))])
    module, ids = LLAMA.from_pretrained(tmp_path), [5]
    for _ in range(4):
        ids.append(int(module(torch.tensor([ids])).logits[0, -1].argmax()))
    # None of these may take effect: they would stop at the first token, sample, or change the logits.
    settings = {"eos_token_id": ids[1], "do_sample": True, "temperature": 5.0, "num_beams": 2, "suppress_tokens": ids}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    values = generate(spec, dtype="fp32")
    assert (values["tokens"][1], values["agreement"], values["prompt_tokens"]) == (ids[1:], 1, [3, 1])
    assert values["texts"][1] == transformers.AutoTokenizer.from_pretrained(tmp_path).decode(ids[1:])


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (slips.stale_cache, "step 3 of prompt .*\ndecoding with the cache differs"),
        (partial(slips.wrong_position, LLAMA, change=lambda at: at - (at > 300).long()), "step 2 of prompt 1"),
        (partial(slips.leaking_pad, LLAMA), "step 1 of prompt .*\npadding changes the result"),
        (partial(slips.wrong_attention, factor=2), "step 1 of prompt .*\nattention by `sdpa` differs"),
    ],
)
@pytest.mark.slow
def test_a_slip_in_the_models_code_is_caught_even_where_bf16_would_hide_it(llama, dull_llama, slip, message):
    with pytest.raises(Failure, match=f"{message}(?s:.*){CODE}"):
        generate(llama if "step 2" in message else dull_llama, during=slip())


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (partial(slips.stale_cache, BF16), "step 3 of prompt .*\nit is right without the cache"),
        (partial(slips.wrong_position, LLAMA, BF16), "step 2 of prompt 1.*\nit is right without the cache"),
        (partial(slips.rounded_position, LLAMA), "of prompt 1.*\nit is right without the cache"),
        (partial(slips.leaking_pad, LLAMA, BF16), "step 1 of prompt 2, in a batch.*\neach prompt is right alone"),
        (partial(slips.wrong_attention, BF16), "step 1 of prompt .*\nit is wrong without the cache too"),
    ],
)
@pytest.mark.slow
def test_a_slip_on_the_target_alone_is_caught(llama, slip, message):
    with pytest.raises(Failure, match=message):
        generate(llama, during=slip())


def test_a_cache_that_goes_stale_late_is_caught(dull_llama):
    spec = dull_llama | {"inputs": {"input_ids": {"shape": [1, 30], "int": [3, 200]}}}
    with pytest.raises(Failure, match=f"step 11 of prompt 1(?s:.*){CODE}"):
        generate(spec, new_tokens=12, during=slips.stale_cache(beyond=37))


@pytest.mark.slow
def test_an_encoder_that_reads_its_pads_is_caught(tmp_path):
    with pytest.raises(Failure, match="padding changes the result"):
        generate(saved("t5", tmp_path), during=slips.leaking_pad(transformers.T5ForConditionalGeneration))


@pytest.mark.slow
def test_a_model_that_ignores_its_mask_can_do_without_padding(llama):
    assert generate(llama, dtype="fp32", padding=False, during=slips.leaking_pad(LLAMA))["padding_error"] is None


@pytest.mark.slow
def test_an_attention_kernel_that_is_two_percent_off_is_named(llama):
    with pytest.raises(Failure, match=r"model.layers.0.self_attn .*\naten._scaled_dot_product"):
        generate(llama, during=faulty("_scaled_dot_product_flash_attention_for_cpu", lambda x: x * 1.02))


def test_a_wrong_choice_of_token_is_caught_with_no_op_checked(llama):
    with pytest.raises(Failure, match=r"step 1 of prompt 1 chose token \d+, but \d+ is best"):
        generate(llama, dtype="fp32", ops="none", padding=False, during=faulty("argmax", lambda at: (at + 1) % 200))


@pytest.mark.slow
def test_a_near_tie_between_experts_is_no_fault_but_a_stale_cache_is(tmp_path):
    spec = saved("mixtral", tmp_path, **SHARP)
    assert generate(spec, new_tokens=12)["first_divergence"] is None
    with pytest.raises(Failure, match="it is right without the cache"):
        generate(spec, during=slips.stale_cache(BF16))


def test_the_default_prompts_and_steps_fit_a_small_context(tmp_path):
    spec = saved("gpt2", tmp_path, n_positions=16)
    values = run_check("generate", models={"m": spec}, model="m")
    assert (values["prompt_tokens"], values["new_tokens"]) == ([8, 6], 8)
    with pytest.raises(ValueError, match="context of 16 tokens; ask for fewer `new_tokens`"):
        generate(spec, new_tokens=16)
    save_tokenizer(tmp_path, ["a"])
    with pytest.raises(ValueError, match="has 13 tokens and 4 `new_tokens`, but the context holds 16"):
        generate(spec | {"prompts": ["a " * 13]})


def test_the_suites_own_inputs_serve_as_prompts(llama):
    inputs = {"input_ids": {"shape": [2, 9], "int": [3, 200]}, "attention_mask": {"shape": [2, 9], "lengths": [4, 9]}}
    values = generate(llama | {"inputs": inputs}, dtype="fp32", new_tokens=1)
    assert (values["prompt_tokens"], values["tokens_per_second"]) == ([4, 9], None)


def test_a_model_that_does_not_generate_is_told_so(tmp_path):
    with pytest.raises(Skip, match="a BertForMaskedLM does not generate"):
        generate(saved("bert", tmp_path))
    with pytest.raises(ValueError, match="needs a model of transformers"):
        run_check("generate", model="mlp")


@pytest.mark.parametrize("held", [torch.float32, BF16])
def test_a_table_of_sinusoids_is_cast_with_the_model(tmp_path, held):
    sizes = {"d_model": 32, "num_layers": 1, "attention_heads": 4, "ffn_dim": 32, "max_position_embeddings": 24}
    transformers.XGLMForCausalLM(transformers.XGLMConfig(vocab_size=200, **sizes)).to(held).save_pretrained(tmp_path)
    assert generate({"huggingface": str(tmp_path)})["first_divergence"] is None


def quantised_llama():
    module = build("llama", max_position_embeddings=24).eval()
    return torch.ao.quantization.quantize_dynamic(module, {torch.nn.Linear})


@pytest.mark.filterwarnings("ignore")  # torch deprecates its quantisation
def test_a_dynamically_quantised_model_generates_in_fp32_alone():
    spec = {"import": "tests.worker.checks.generate.test_generate:quantised_llama"}
    assert generate(spec, dtype="fp32")["first_divergence"] is None
    with pytest.raises(Failure, match="linear_dynamic"):
        generate(spec, dtype="fp32", during=faulty("linear_dynamic"))
    with pytest.raises(Skip, match="only on the CPU, in fp32"):
        generate(spec)


@pytest.mark.parametrize("mask", [lambda dtype: torch.finfo(dtype).min, lambda dtype: -1e9])
def test_a_token_that_the_model_bans_neither_fails_it_nor_hides_a_fault(tmp_path, mask):
    spec, healthy = saved("llama", tmp_path, max_position_embeddings=24, **SHARP), LLAMA.forward

    @wraps(healthy)
    def forward(*args, **kwargs):
        result = healthy(*args, **kwargs)
        result.logits[..., 9] = mask(result.logits.dtype)
        return result

    with patch.object(LLAMA, "forward", forward):
        assert generate(spec, dtype="fp32")["kl_divergence"] < 1e-6
        with pytest.raises(Failure, match="first diverges at step 3"):
            generate(spec, dtype="fp32", during=slips.stale_cache())


def test_a_picture_that_is_left_out_is_said(llama):
    inputs = {"input_ids": {"values": [[5, 6, 7]]}, "pixel_values": {"shape": [1, 3, 8, 8]}}
    (warning,) = generate(llama | {"inputs": inputs}, dtype="fp32")["warnings"]
    assert "does not use the input pixel_values" in warning
