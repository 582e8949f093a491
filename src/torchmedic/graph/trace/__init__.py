"""Records a call, and shows that the record can stand in for the Python."""
