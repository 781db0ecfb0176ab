# Records which messages nothing will ever receive, so that they can be dropped on arrival: those
# on a freed communicator, and the chunks of such a message. The records lie in the table of control
# handlers, under the context of chunks.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from ucomm.core.sys.list cimport Entry, Key, add_entry, find_entry, remove_entry, visit_entries
from ucomm.core.transport.context_ids cimport CHUNKS, team_id_of
from ucomm.core.transport.engine cimport Engine

cdef enum:
    PAGE_WORDS = 16
    PAGE_SPAN = 2048  # of even contexts, at a bit each

cdef struct Page:  # A rank numbers its contexts consecutively, so many share a page.
    Entry entry
    uint64_t freed[PAGE_WORDS]


cdef inline Entry* add_record(Engine* engine, Key key, size_t size) noexcept nogil:
    """Add an empty record. NULL when memory has run out; the messages are then kept."""
    cdef Entry* entry = <Entry*>calloc(1, size)
    if entry != NULL:
        entry.key = key
        add_entry(&engine.control_handlers, entry)
    return entry


cdef inline void remove_record(Entry* entry, void* engine) noexcept nogil:
    if entry.key.context == CHUNKS and entry.key.tag != 0:  # a handler has tag 0
        remove_entry(&(<Engine*>engine).control_handlers, entry)
        free(entry)


cdef inline void remove_records(Engine* engine) noexcept nogil:
    visit_entries(&engine.control_handlers, remove_record, engine)


cdef inline uint64_t* word_of(Engine* engine, uint64_t context, bint adds) noexcept nogil:
    """Return the word that holds a context's bit; NULL if its page is missing."""
    cdef Key key = Key(CHUNKS, 1 + context // PAGE_SPAN, -1)
    cdef Entry* entry = find_entry(&engine.control_handlers, &key, NULL)
    if entry == NULL and adds:
        entry = add_record(engine, key, sizeof(Page))
    return NULL if entry == NULL else &(<Page*>entry).freed[context % PAGE_SPAN >> 7]


cdef inline uint64_t bit_of(uint64_t context) noexcept nogil:
    return <uint64_t>1 << (team_id_of(context) & 63)


cdef inline void set_freed(Engine* engine, uint64_t context, bint freed) noexcept nogil:
    cdef uint64_t* word = word_of(engine, context, freed)
    if word != NULL:
        word[0] = word[0] | bit_of(context) if freed else word[0] & ~bit_of(context)


cdef inline bint is_freed(Engine* engine, uint64_t context) noexcept nogil:
    cdef uint64_t* word = word_of(engine, context, False)
    return word != NULL and word[0] & bit_of(context) != 0
