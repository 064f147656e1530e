/* Prints all that a process inherits. In C, because an interpreter would change some of it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

extern char **environ;

static void copy(FILE *out, const char *path, const char *start) {
    char line[512];
    FILE *in = fopen(path, "r");
    while (fgets(line, sizeof line, in))
        if (!strncmp(line, start, strlen(start))) fputs(line, out);
    fclose(in);
}

int main(int argc, char **argv) {
    int flags[64];
    struct stat status;
    for (int fd = 0; fd < 64; fd++) flags[fd] = fcntl(fd, F_GETFL);
    FILE *out = fopen(argv[1], "w");
    for (int fd = 0; fd < 64; fd++)
        if (flags[fd] >= 0 && !fstat(fd, &status))
            fprintf(out, "fd %d %o %o\n", fd, flags[fd], status.st_mode & S_IFMT);
    for (int i = 0; i < argc; i++) fprintf(out, "arg [%s]\n", argv[i]);
    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, "GOVERNOR_", 9)) fprintf(out, "env [%s]\n", *entry);
    const char *fields[] = {"SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt", "Umask"};
    for (int i = 0; i < 6; i++) copy(out, "/proc/self/status", fields[i]);
    copy(out, "/proc/self/limits", "");
    fprintf(out, "leads its session: %d\n", getsid(0) == getpid());
    return 7;
}
