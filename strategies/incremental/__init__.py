"""Methods for domains that arrive one after another."""
