"""The methods of `Client`, in a module for each resource. `client.py` lists them."""
