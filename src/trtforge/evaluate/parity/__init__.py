"""Comparing trtforge's fp32 program with the model's own library, and timing that library."""
