"""Back ends move data. Argument checks and gradients live above them."""
