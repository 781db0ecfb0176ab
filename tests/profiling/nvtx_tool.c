/* A tool, as NVTX loads one, that prints each range. Handles are copies of the names. */

#include <stdio.h>
#include <string.h>

enum { CALLBACKS = 1, DOMAINS = 5 };
enum { PUSH = 4, POP = 5, REGISTER_STRING = 10, CREATE_DOMAIN = 12 };

struct event {
    char other_fields[40];
    const char *message;
};

struct callbacks {
    size_t size;
    int (*get_slots)(int module, void ****slots, unsigned *count);
};

static void *create_domain(const char *name) { return strdup(name); }

static void *register_string(void *domain, const char *text) { return strdup(text); }

static int push(const char *domain, const struct event *event)
{
    return dprintf(1, "%s:%s[", domain, event->message) < 0;
}

static int pop(void *domain) { return dprintf(1, "] ") < 0; }

int InitializeInjectionNvtx2(const struct callbacks *(*get_table)(unsigned))
{
    void ***slots;
    unsigned count;
    if (!get_table(CALLBACKS)->get_slots(DOMAINS, &slots, &count))
        return 0;
    *slots[PUSH] = push;
    *slots[POP] = pop;
    *slots[REGISTER_STRING] = register_string;
    *slots[CREATE_DOMAIN] = create_domain;
    return 1;
}
