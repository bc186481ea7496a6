"""Pytrees, users' inputs and functions, devices and threads: what every other layer builds on."""
