"""The code of the command `pagewarp bench`. Nothing in it is public."""
