"""The layers that families are composed of, each with its mapping and its graph."""
