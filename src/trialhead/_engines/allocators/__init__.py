"""Allocators decide which slots each request gets. See `protocol.Allocator`."""
