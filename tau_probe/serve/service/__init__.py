"""The scoring service: `tau-probe serve`, and the app that `create_app` makes."""
