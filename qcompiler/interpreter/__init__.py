"""A program as a graph of torch operations, and its Hessians."""
