"""What runs beside the user's code: the session, reports, and the link to the driver."""
