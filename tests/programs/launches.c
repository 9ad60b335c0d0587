// Starts a command with an empty environment, in the way that the first argument names.
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IF(name) if (!strcmp(words[1], name))

int main(int count, char** words) {
  char *none[] = {NULL}, *shell[] = {"sh", "-c", words[2], NULL}, line[256];
  pid_t child;
  IF("execle") execle("/bin/sh", "sh", "-c", words[2], NULL, none);
  IF("execve") execve("/bin/sh", shell, none);
  IF("execvpe") execvpe("sh", shell, NULL);
  IF("fexecve") fexecve(open("/bin/sh", O_RDONLY), shell, none);
  IF("posix_spawn") return posix_spawn(&child, "/bin/sh", NULL, NULL, shell, none) || wait(NULL) < 0;
  IF("posix_spawnp") return posix_spawnp(&child, "sh", NULL, NULL, shell, none) || wait(NULL) < 0;
  IF("inherited") execv("/bin/sh", shell);
  clearenv();
  IF("execl") execl("/bin/sh", "sh", "-c", words[2], NULL);
  IF("execlp") execlp("sh", "sh", "-c", words[2], NULL);
  IF("execv") execv("/bin/sh", shell);
  IF("execvp") execvp("sh", shell);
  IF("system") return system(words[2]);
  IF("popen") {
    FILE* output = popen(words[2], "r");
    while (fgets(line, sizeof line, output)) fputs(line, stdout);
    return pclose(output);
  }
  return 1;
}
