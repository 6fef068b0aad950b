"""`label`: a page in the browser that runs the labelling loop, or goes through an audit."""
