for (const time of document.querySelectorAll("time")) {
  time.textContent = " · " + new Date(1000 * time.dataset.start).toLocaleString();
}
const grid = document.getElementById("grid");
const tip = document.getElementById("tip");
if (grid) {
  const rows = JSON.parse(grid.dataset.rows);
  grid.onpointerleave = () => (tip.hidden = true);
  grid.onpointermove = ({ clientX, clientY }) => {
    const box = grid.getBoundingClientRect();
    const place = (offset) => Math.min(Math.max(Math.floor((offset / box.width) * rows.length), 0), rows.length - 1);
    const [x, y] = [place(clientX - box.left), place(clientY - box.top)];
    const [, messages, bytes] = rows[y][1].find((cell) => cell[0] === x) ?? [x, 0, 0];
    tip.textContent = `from ${rows[y][0]}\nto ${rows[x][0]}\n` +
      `${bytes.toLocaleString()} bytes in ${messages.toLocaleString()} messages`;
    tip.hidden = false;
    tip.style.left = Math.min(clientX + 14, innerWidth - tip.offsetWidth) + "px";
    tip.style.top = clientY + 14 + "px";
  };
}
