"""What the operating system offers: processes, limits and a loop over file descriptors."""
