"""This process's connection to a Ray cluster, which Ray's allocator and transport share."""
