/* The keys that authenticate a worker's TCP connections, and the proofs computed from them.
 *
 * A worker has a key of its own, and learns the keys of others with their addresses. So as soon
 * as one of two workers has the other's address, they have a key in common, and either can
 * connect. */
#ifndef UCOMM_KEYRINGS_H
#define UCOMM_KEYRINGS_H

#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "sys/siphash.h"

/* The most keys that one proof covers. */
#define MAX_TAGS 16

/* An IPv4 or IPv6 address and port. */
typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} SocketAddress;

/* The first bytes of a connection: a nonce, and its message authentication codes (tags). */
typedef struct {
    Bits128 nonce;
    Bits128 tags[MAX_TAGS]; /* one for each key that the listener may have */
} Proof;

/* Another worker's key and address, in a keyring's list. */
typedef struct PeerKey {
    struct PeerKey *older;
    Bits128 key;
    size_t length;
    char address[]; /* UCX's */
} PeerKey;

/* One worker's keys and listeners. It is never freed, since closed sockets may still point at
 * it. */
typedef struct Keyring {
    struct Keyring *older;
    const void *owner; /* its engine; NULL once it is emptied */
    Bits128 own_key;
    PeerKey *peer_keys;
    SocketAddress *listeners;
    size_t listener_count;
    Bits128 *nonces; /* of the proofs accepted so far, so that none can be replayed */
    size_t nonce_count;
} Keyring;

enum { BY_CALLER, BY_LISTENER };

static pthread_mutex_t keyrings_mutex = PTHREAD_MUTEX_INITIALIZER;
static Keyring *keyrings;

static void lock_keyrings(void)
{
    pthread_mutex_lock(&keyrings_mutex);
}

static void unlock_keyrings(void)
{
    pthread_mutex_unlock(&keyrings_mutex);
}

/* Compares in constant time. */
static int same_bits(Bits128 first, Bits128 second)
{
    return ((first.low ^ second.low) | (first.high ^ second.high)) == 0;
}

static const void *ip_of(const SocketAddress *place, size_t *length)
{
    *length = place->any.sa_family == AF_INET ? 4 : 16;
    return *length == 4 ? (const void *)&place->v4.sin_addr : (const void *)&place->v6.sin6_addr;
}

/* Returns the size of a socket address up to the end of its IP address. */
static size_t significant_length(const SocketAddress *place)
{
    size_t length;
    const char *ip = ip_of(place, &length);
    return ip - (const char *)place + length;
}

/* Computes a tag. It covers the listener's address, so whoever has taken over a dead peer's port
 * cannot use the proofs that arrive there anywhere else. */
static Bits128 tag_of(Bits128 key, Bits128 nonce, const SocketAddress *listener, uint64_t role)
{
    uint64_t words[5] = {nonce.low, nonce.high, role << 16 | listener->v4.sin_port};
    size_t length;
    const void *ip = ip_of(listener, &length);
    memcpy(&words[3], ip, length);
    return siphash(key, words, 5);
}

/* Whether a peer may be the one that listens here. A UCX address contains the port verbatim, and
 * the IP address too unless that is loopback. */
static int may_listen_at(const PeerKey *peer, const SocketAddress *place)
{
    size_t length;
    const unsigned char *ip = ip_of(place, &length);
    int is_loopback = length == 4 ? ip[0] == 127 : IN6_IS_ADDR_LOOPBACK(&place->v6.sin6_addr);
    return memmem(peer->address, peer->length, &place->v4.sin_port, sizeof place->v4.sin_port)
           && (is_loopback || memmem(peer->address, peer->length, ip, length));
}

/* The callers of all that follows hold the mutex. */

static Keyring *keyring_of(const void *owner)
{
    Keyring *ring = keyrings;
    while (ring != NULL && ring->owner != owner)
        ring = ring->older;
    return ring;
}

static Keyring *add_keyring(const void *owner, const void *key)
{
    Keyring *ring = calloc(1, sizeof *ring);
    if (ring != NULL) {
        *ring = (Keyring){.older = keyrings, .owner = owner};
        memcpy(&ring->own_key, key, sizeof ring->own_key);
        keyrings = ring;
    }
    return ring;
}

static void empty_keyring(const void *owner)
{
    Keyring **place = &keyrings, *ring;
    while (*place != NULL && (*place)->owner != owner)
        place = &(*place)->older;
    if ((ring = *place) == NULL)
        return;
    *place = ring->older;
    for (PeerKey *peer = ring->peer_keys, *older; peer != NULL; peer = older) {
        older = peer->older;
        free(peer);
    }
    free(ring->listeners);
    free(ring->nonces);
    *ring = (Keyring){0};
}

/* This and the next return 0 when memory has run out. */
static int add_key(Keyring *ring, const void *key, const void *address, size_t length)
{
    PeerKey *peer = malloc(sizeof *peer + length);
    if (peer == NULL)
        return 0;
    peer->older = ring->peer_keys;
    peer->length = length;
    memcpy(&peer->key, key, sizeof peer->key);
    memcpy(peer->address, address, length);
    ring->peer_keys = peer;
    return 1;
}

static int add_listener(Keyring *ring, const SocketAddress *place)
{
    SocketAddress *listeners = realloc(ring->listeners, (ring->listener_count + 1) * sizeof *place);
    if (listeners == NULL)
        return 0;
    ring->listeners = listeners;
    listeners[ring->listener_count++] = *place;
    return 1;
}

/* Removes an address from all keyrings, because a new socket listens there now. */
static void forget_listener(const SocketAddress *place)
{
    for (Keyring *ring = keyrings; ring != NULL; ring = ring->older)
        for (size_t index = ring->listener_count; index--;)
            if (memcmp(&ring->listeners[index], place, significant_length(place)) == 0)
                ring->listeners[index] = ring->listeners[--ring->listener_count];
}

/* Returns the keyring of the worker that sends this UCX connection request, which contains the
 * address of its listener; NULL if that is no worker of ours. */
static Keyring *keyring_named_in(const void *request, size_t length)
{
    for (Keyring *ring = keyrings; ring != NULL; ring = ring->older)
        for (size_t index = 0; index < ring->listener_count; index++)
            if (memmem(request, length, &ring->listeners[index],
                       significant_length(&ring->listeners[index])))
                return ring;
    return NULL;
}

/* Makes a proof with every key that the listener may have, and the answer expected for each.
 * Returns their number, or 0 on failure. */
static int make_proof(const Keyring *ring, const SocketAddress *listener, Proof *proof,
                      Bits128 *answers)
{
    Bits128 keys[MAX_TAGS] = {ring->own_key};
    int count = 1;
    for (const PeerKey *peer = ring->peer_keys; peer && count < MAX_TAGS; peer = peer->older)
        if (!same_bits(peer->key, keys[count - 1]) && may_listen_at(peer, listener))
            keys[count++] = peer->key;
    memset(proof, 0, sizeof *proof);
    if (getrandom(&proof->nonce, sizeof proof->nonce, 0) != sizeof proof->nonce)
        return 0;
    for (int index = 0; index < count; index++) {
        proof->tags[index] = tag_of(keys[index], proof->nonce, listener, BY_CALLER);
        answers[index] = tag_of(keys[index], proof->nonce, listener, BY_LISTENER);
    }
    return count;
}

static int proves(const Proof *proof, Bits128 key, const SocketAddress *listener)
{
    Bits128 tag = tag_of(key, proof->nonce, listener, BY_CALLER);
    int found = 0;
    for (int index = 0; index < MAX_TAGS; index++)
        found |= same_bits(tag, proof->tags[index]);
    return found;
}

/* Returns whether a proof is valid and no replay, and if so computes the answer. */
static int accept_proof(Keyring *ring, const SocketAddress *listener, const Proof *proof,
                        Bits128 *answer)
{
    Bits128 key = ring->own_key;
    if (ring->owner == NULL)
        return 0;
    for (const PeerKey *peer = ring->peer_keys; !proves(proof, key, listener); peer = peer->older) {
        if (peer == NULL)
            return 0;
        key = peer->key;
    }
    for (size_t index = 0; index < ring->nonce_count; index++)
        if (same_bits(ring->nonces[index], proof->nonce))
            return 0;
    Bits128 *nonces = realloc(ring->nonces, (ring->nonce_count + 1) * sizeof *nonces);
    if (nonces == NULL)
        return 0;
    ring->nonces = nonces;
    nonces[ring->nonce_count++] = proof->nonce;
    *answer = tag_of(key, proof->nonce, listener, BY_LISTENER);
    return 1;
}

#endif
