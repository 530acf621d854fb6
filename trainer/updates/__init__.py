"""How a step changes the weights in each mode. No code outside this package asks which is on."""
