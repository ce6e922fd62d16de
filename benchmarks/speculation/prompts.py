"""Model-written prompts: four each of chat, code and reasoning."""

PROMPTS = (
    "I'm visiting Lisbon for three days in March. How should I spend them?",
    "Write a short story about a lighthouse keeper who receives a letter addressed to someone else.",
    "Explain to a twelve-year-old why the seasons change, and why they are reversed south of the equator.",
    "Draft a polite email asking my landlord to repair a heater that has been broken for two weeks.",
    "Write a Python class for a least-recently-used cache, with get and put, and explain how it works.",
    "Write a JavaScript function that debounces another function, then show how to use it on a search box.",
    "Give me SQL that finds each department's three best-paid employees, and describe each clause.",
    "In C, read a text file and print its ten most common words. Comment the code.",
    "A tank fills in 6 hours through one pipe and in 9 through another, and drains in 12. With all three "
    "open, how long does it take to fill? Think step by step.",
    "Prove that the sum of the first n odd numbers is n squared, first by induction and then with a picture.",
    "Ana is older than Ben, Cho is younger than Dee, and Ben is older than Dee. Order them by age, and "
    "justify every step.",
    "Should a small bakery lease or buy a $12,000 oven that lasts eight years? Weigh the costs and the "
    "risks.",
)
