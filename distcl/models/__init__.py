"""Networks and classifiers, written for one device."""
