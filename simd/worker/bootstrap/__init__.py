"""How a worker's process comes to be, and how it is kept from outliving the daemon."""
