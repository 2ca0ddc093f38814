"""Work on an adapter's experts: importing them, fitting a router, exporting, shrinking."""
