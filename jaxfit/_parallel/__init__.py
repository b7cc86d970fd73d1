"""How jaxfit meets JAX: pytrees, compiled programs, and rows split over devices and hosts."""
