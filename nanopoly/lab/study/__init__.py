"""What study.py leans on: which runs are needed, starting them, and comparing them."""
