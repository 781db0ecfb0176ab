# Declarations of the socket calls that the engine uses.

cdef extern from "<sys/socket.h>" nogil:
    enum:
        AF_UNIX
        MSG_DONTWAIT
        MSG_NOSIGNAL
        MSG_WAITALL
        SHUT_RDWR
        SOCK_CLOEXEC
        SOCK_DGRAM
    struct sockaddr:
        pass
    int accept4(int fd, void* address, void* length, int flags)
    int bind(int fd, const sockaddr* address, unsigned length)
    ssize_t recv(int fd, void* data, size_t length, int flags)
    ssize_t send(int fd, const void* data, size_t length, int flags)
    ssize_t sendto(
        int fd, const void* data, size_t length, int flags, const sockaddr* address,
        unsigned address_length)
    int shutdown(int fd, int how)
    int socket(int family, int kind, int protocol)

cdef extern from "<sys/un.h>" nogil:
    struct sockaddr_un:
        unsigned short sun_family
        char sun_path[108]
