"""What the commands of math_shapes.py compute, print and draw."""
