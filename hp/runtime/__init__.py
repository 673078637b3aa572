"""Everything with an effect: data, collectives, dispatch and the records of them."""
