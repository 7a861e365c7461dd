"""Reading problems and ordering them."""
