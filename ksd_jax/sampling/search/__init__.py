"""The search for modes, which gives the chains their starts and their first frames."""
