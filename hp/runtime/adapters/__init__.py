"""Parts of torch that dispatch alone would get wrong, and what runs in their place."""
