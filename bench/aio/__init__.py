"""Times ``ucomm.aio`` beside UCXX and asyncio's streams, and Dask over it beside Dask's TCP."""
