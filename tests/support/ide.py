"""Just enough of an IDE: a client of the Debug Adapter Protocol."""

import json
import subprocess
import threading

from harness import TIMEOUT


class DapClient:
    def __init__(self, command, folder):
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder)
        self._timer = threading.Timer(TIMEOUT, self._server.kill)
        self._timer.start()
        self._sent = 0
        self.messages = []
        self._unread = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self.request("disconnect", terminateDebuggee=True)
        finally:
            self._timer.cancel()
            self._server.kill()
            self._server.communicate()

    def send(self, command, **arguments):
        self._sent += 1
        body = json.dumps({"seq": self._sent, "type": "request", "command": command, "arguments": arguments})
        self._server.stdin.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self._server.stdin.flush()
        return self._sent

    def wait_for(self, **fields):
        while not (found := next((each for each in self._unread if fields.items() <= each.items()), None)):
            header = self._server.stdout.readline()
            assert header, self.messages
            if header.startswith(b"Content-Length"):
                self._server.stdout.readline()
                self.messages.append(json.loads(self._server.stdout.read(int(header.split()[1]))))
                self._unread.append(self.messages[-1])
        self._unread.remove(found)
        return found

    def request(self, command, **arguments):
        reply = self.wait_for(request_seq=self.send(command, **arguments))
        assert reply["success"], reply
        return reply.get("body")

    def children(self, variable):
        listed = self.request("variables", variablesReference=variable["variablesReference"])["variables"]
        return {each["name"]: each for each in listed}
