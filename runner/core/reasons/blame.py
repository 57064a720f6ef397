"""Whose fault a wrong result is. runner/machine/diagnose/rules.yaml says what to do about each."""

from enum import Enum


class Blame(str, Enum):
    TRANSIENT = "transient"
    DEVICE = "device"
    KERNEL = "kernel"
    SETTING = "setting"
    MODEL = "model"
