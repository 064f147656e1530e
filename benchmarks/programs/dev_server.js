// Answers as `loopback.py server` does, after 5 ms of work, but is a real node server.
const fs = require("fs");
const net = require("net");

const server = net.createServer((connection) => {
  connection.on("data", (request) => {
    const start = process.cpuUsage();
    while (Object.values(process.cpuUsage(start)).reduce((a, b) => a + b) < 5000);
    connection.write(request);
  });
  connection.on("end", () => server.close());
});
server.listen(0, "127.0.0.1", () => {
  fs.writeFileSync("port.new", String(server.address().port));
  fs.renameSync("port.new", "port");
});
