"""Stands for AMD's ROCm wheels, which hip-python asks for its libraries first."""

import fake_driver


def find_libraries(*names):
    return [fake_driver.library("hip") for name in names if name == "amdhip64"]
