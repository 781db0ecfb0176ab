# Nothing here is visible from Python; see message_task.pxd.
