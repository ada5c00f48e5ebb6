"""The guide's filter: a bank of Gaussian filters, one for each draw of the globals."""
