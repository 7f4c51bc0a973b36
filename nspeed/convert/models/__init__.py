"""One module per `model_type`, named after it. `nspeed.convert.families.Family` says what each one holds."""
