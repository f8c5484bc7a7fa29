"""What processes on one host share instead of copying: `share`, pipes, and shared tensors."""
