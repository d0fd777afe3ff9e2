"""What ESGR, DGR and iCaRL have in common: they rehearse old classes with kept or generated images."""
