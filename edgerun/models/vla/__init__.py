"""Scene-Adaptive VLA: a driving model that chooses how many of its language-model layers to run, and which."""
