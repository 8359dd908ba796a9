"""What `report` reads, and the page that it makes."""
