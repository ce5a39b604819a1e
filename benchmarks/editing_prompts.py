"""The answers to these prompts mostly copy them, with departures that range from rare to frequent."""

EDITS = (
    """Rename `acc` to `balance` in this function. Reply with the whole function and nothing else.

def settle(entries, fee=0.5):
    acc = 0.0
    for entry in entries:
        if entry.kind == "deposit":
            acc += entry.amount
        elif entry.kind == "withdrawal":
            acc -= entry.amount + fee
        else:
            raise ValueError(f"unknown kind: {entry.kind}")
    return round(acc, 2)""",
    """Fix the spelling in this notice, and change nothing else. Reply with the whole notice.

The ferry to the northern islands will not sail on Wensday, because the harbour is being dredged. Passengers \
who have alredy bought tickets may travel on any other day this month, or ask for a refund at the office \
beside the fish market. Bicycles and dogs are still carried free of charge, but cars must be booked in \
advanse. We are sorry for the trouble, and thank you for your pacience.""",
    """Rewrite this JSON with port 9090 and debug false. Reply with the JSON alone.

{
  "name": "greenhouse-monitor",
  "host": "localhost",
  "port": 8080,
  "debug": true,
  "sensors": ["humidity", "temperature", "soil moisture"],
  "interval_seconds": 30,
  "log_file": "logs/greenhouse.log"
}""",
    """Put this paragraph into the past tense, and keep every other word.

Marta opens the bakery at five and lights the big oven. She weighs the flour, checks the starter and shapes \
forty loaves before the street is awake. Her brother carries the trays to the window, and the first \
customer always asks for the darkest crust. By noon the shelves are empty and she sweeps the floor.""",
)
