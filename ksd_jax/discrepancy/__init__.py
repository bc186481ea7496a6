"""How far points are from a target or from each other: the KSD, the MMD and the test of fit."""
