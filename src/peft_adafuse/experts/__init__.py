"""Work on an adapter's experts: importing, fitting a router, exporting, shrinking."""
