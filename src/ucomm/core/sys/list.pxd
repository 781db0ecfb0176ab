# Intrusive circular lists, and a hash table that keeps equal keys in order of insertion.
#
# An item embeds its list node, so inserting it allocates nothing.

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc

from ucomm.core.sys.system cimport mix


# A node of a doubly linked list. The list's head is a node too.
cdef struct ListNode:
    ListNode* next  # NULL while in no list
    ListNode* previous

# What messages are matched by.
cdef struct Key:
    uint64_t context
    int64_t tag
    int64_t source

# An item of a hash table.
cdef struct Entry:
    ListNode link
    Key key
    void* owner  # the struct that it is embedded in

# A hash table with chaining. It starts as zeros, and needs a `resize` before use.
cdef struct Table:
    ListNode* buckets
    size_t width  # the number of buckets, a power of two
    size_t count  # of entries


cdef inline void make_empty(ListNode* head) noexcept nogil:
    head.next = head
    head.previous = head


cdef inline bint is_empty(const ListNode* head) noexcept nogil:
    return head.next == head


cdef inline void insert_before(ListNode* place, ListNode* link) noexcept nogil:
    """Insert ``link`` before ``place``. If that is the list's head, this appends."""
    link.next = place
    link.previous = place.previous
    place.previous.next = link
    place.previous = link


cdef inline void detach(ListNode* link) noexcept nogil:
    link.previous.next = link.next
    link.next.previous = link.previous
    link.next = NULL


cdef inline ListNode* bucket_of(const Table* table, const Key* key) noexcept nogil:
    cdef uint64_t hash = mix(mix(key.context + (<uint64_t>key.source << 20), 0), key.tag)
    return &table.buckets[hash & (table.width - 1)]


cdef inline bint resize(Table* table, size_t width) noexcept nogil:
    """Rehash the table into ``width`` buckets. False, with no change, if memory has run out."""
    cdef Table old = table[0]
    cdef ListNode* link
    cdef size_t index
    cdef ListNode* buckets = <ListNode*>malloc(width * sizeof(ListNode))
    if buckets == NULL:
        return False
    table.buckets = buckets
    table.width = width
    for index in range(width):
        make_empty(&buckets[index])
    for index in range(old.width):
        while not is_empty(&old.buckets[index]):
            link = old.buckets[index].next
            detach(link)
            insert_before(bucket_of(table, &(<Entry*>link).key), link)
    free(old.buckets)
    return True


cdef inline void add_entry(Table* table, Entry* entry) noexcept nogil:
    if table.count >= table.width:
        resize(table, 4 * table.width)  # failing only makes look-ups slower
    insert_before(bucket_of(table, &entry.key), &entry.link)
    table.count += 1


cdef inline void remove_entry(Table* table, Entry* entry) noexcept nogil:
    detach(&entry.link)
    table.count -= 1


cdef inline Entry* find_entry(const Table* table, const Key* key, Entry* after) noexcept nogil:
    """Return the oldest entry with this key, or the next after ``after``; NULL if none."""
    if table.count == 0:
        return NULL
    cdef ListNode* head = bucket_of(table, key)
    cdef ListNode* link = head.next if after == NULL else after.link.next
    cdef Entry* entry
    while link != head:
        entry = <Entry*>link
        if (entry.key.tag == key.tag and entry.key.source == key.source
                and entry.key.context == key.context):
            return entry
        link = link.next
    return NULL


cdef inline void visit_entries(
        Table* table, void (*visit)(Entry*, void*) noexcept nogil, void* argument) noexcept nogil:
    """Call a function on every entry. It may remove the entry it is given, but no other."""
    cdef size_t index
    cdef ListNode* link
    cdef ListNode* following
    for index in range(table.width if table.count else 0):
        link = table.buckets[index].next
        while link != &table.buckets[index]:
            following = link.next
            visit(<Entry*>link, argument)
            link = following
