"""What methods, the server and the sites share. Method authors import `fedshift.common.method`."""
