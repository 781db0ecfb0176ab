/* What each operation sends, and makes of what arrives. */
#include "nccl.h"

static size_t block_bytes(Signature signature) {
    return signature.count * item_bytes(signature.dtype);
}

void size_operands(Operation *operation) {
    int size = operation->comm->size;
    bool is_root = operation->signature.peer == operation->comm->rank;
    const int blocks[][2] = {
        [ALL_REDUCE] = {1, 1},
        [REDUCE] = {1, is_root},
        [REDUCE_SCATTER] = {size, 1},
        [BROADCAST] = {is_root, 1},
        [ALL_GATHER] = {1, size},
        [SEND] = {1, 0},
        [RECEIVE] = {0, 1},
    };
    int kind = operation->signature.kind;
    operation->source.bytes = blocks[kind][0] * block_bytes(operation->signature);
    operation->target.bytes = blocks[kind][1] * block_bytes(operation->signature);
}

/* In a collective every rank hears from every other, if only its signature. */
void start_operation(Operation *operation) {
    Signature signature = operation->signature;
    Operand source = operation->source;
    size_t block = source.bytes ? block_bytes(signature) : 0;
    operation->is_done = false;
    if (signature.kind == SEND)
        post(operation->comm, signature.peer, PAYLOAD, signature, source.host, block);
    for (int rank = 0; signature.kind < SEND && rank < operation->comm->size; rank++) {
        const char *start = source.host + (signature.kind == REDUCE_SCATTER ? rank * block : 0);
        bool is_needed = signature.kind != REDUCE || rank == signature.peer;
        post(operation->comm, rank, COLLECTIVE, signature, start, is_needed ? block : 0);
    }
}

/* A send lasts until its receive has run, as NCCL's do once they outgrow its buffers. */
static bool finish_message(Operation *operation) {
    Communicator *comm = operation->comm;
    Signature own = operation->signature;
    Message *message = take_message(comm, own.peer, own.kind == SEND ? RECEIPT : PAYLOAD);
    if (!message) return false;
    size_t bytes = block_bytes(own), theirs = block_bytes(message->header.signature);
    if (own.kind == RECEIVE) post(comm, own.peer, RECEIPT, own, NULL, 0);
    if (bytes != theirs)
        comm->error = complain(INVALID_USAGE, "mismatch: a message has %zu bytes on rank %d, "
                               "but %zu on rank %d", bytes, comm->rank, theirs, own.peer);
    else if (operation->target.bytes)
        memcpy(operation->target.host, message->data, bytes);
    free(message);
    return !comm->error;
}

static int compare(const Communicator *comm, Signature own, Header header) {
    Signature other = header.signature;
    bool only_moves = own.kind == BROADCAST || own.kind == ALL_GATHER;
    if (own.kind == other.kind && own.op == other.op && own.peer == other.peer &&
        block_bytes(own) == block_bytes(other) && (only_moves || own.dtype == other.dtype))
        return SUCCESS;
    return complain(INVALID_USAGE, "mismatch: kind, dtype, op, root and count are %d, %d, %d, %d, "
                    "%zu on rank %d, but %d, %d, %d, %d, %zu on rank %d",
                    own.kind, own.dtype, own.op, own.peer, own.count, comm->rank,
                    other.kind, other.dtype, other.op, other.peer, other.count, header.source);
}

static void combine(Operation *operation, Message **parts) {
    Signature own = operation->signature;
    size_t block = block_bytes(own);
    char *target = operation->target.host;
    if (own.kind == BROADCAST)
        memcpy(target, parts[own.peer]->data, block);
    else if (own.kind == ALL_GATHER)
        for (int rank = 0; rank < operation->comm->size; rank++)
            memcpy(target + rank * block, parts[rank]->data, block);
    else if (operation->target.bytes)
        reduce(target, parts, operation->comm->size, own);
}

static bool finish_collective(Operation *operation) {
    Communicator *comm = operation->comm;
    if (!have_all_sent(comm, COLLECTIVE)) return false;
    Message *parts[comm->size];
    int status = SUCCESS;
    for (int rank = 0; rank < comm->size; rank++) {
        parts[rank] = take_message(comm, rank, COLLECTIVE);
        status = status ?: compare(comm, operation->signature, parts[rank]->header);
    }
    if (status)
        comm->error = status;
    else
        combine(operation, parts);
    for (int rank = 0; rank < comm->size; rank++) free(parts[rank]);
    return !status;
}

/* Operations that read one queue finish in their order, as nothing arrives during a pass. */
bool finish_operations(Job *job) {
    bool all_have = true;
    for (Operation *each = job->operations; each; each = each->next) {
        bool is_collective = each->signature.kind < SEND;
        if (!each->is_done && !job->comm->error)
            each->is_done = is_collective ? finish_collective(each) : finish_message(each);
        all_have &= each->is_done;
    }
    return all_have;
}
