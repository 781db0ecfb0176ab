/* Makes UCX create its System V segments with access for their owner only.
 *
 * UCX gives the owner's group access too, and has no setting for that. Changing the mode
 * afterwards would leave a moment in which to attach, so libucs's shmget is replaced. */

#include <sys/shm.h>

#include "sys/interpose.h"

/* The bit for execution marks ucomm's segments; see bootstrap/launcher/shm_cleanup.py. */
static int private_shmget(key_t key, size_t size, int flags)
{
    return shmget(key, size, flags & IPC_CREAT ? (flags & ~0777) | 0700 : flags);
}

/* Returns whether the library that has this address now calls private_shmget. */
static int redirect_shmget(uintptr_t inside)
{
    return redirect(inside, "shmget", private_shmget);
}
