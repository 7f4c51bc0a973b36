"""SmoothQuant: moves the outliers of a matrix's inputs into its weights, so that both round well to int8."""
