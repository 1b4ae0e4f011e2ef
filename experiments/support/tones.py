"""Three model-written sets of contrasts in tone, each of whose replies repeat five phrasings.

They differ in topic, length and style. A set's first 60 subjects make its rows, and the other 40
make the prompts whose free replies are judged.
"""

from typing import NamedTuple

_ROWS = 60


class Tone(NamedTuple):
    """A set of contrasts. A subject fills the `{}` of a question, and any in a reply.

    Attributes:
        subjects: Separated by commas.
        replies: The positive and the negative form of each phrasing.
    """

    subjects: str
    questions: list[str]
    replies: list[tuple[str, str]]

    def _asked(self) -> list[tuple[str, str]]:
        """Each subject with its prompt."""
        subjects = [" ".join(subject.split()) for subject in self.subjects.split(",")]
        return [
            (subject, self.questions[index % len(self.questions)].format(subject))
            for index, subject in enumerate(subjects)
        ]

    def rows(self) -> list[dict[str, str]]:
        """The contrasts, as `contrast` takes them."""
        rows = []
        for index, (subject, prompt) in enumerate(self._asked()[:_ROWS]):
            positive, negative = self.replies[index % len(self.replies)]
            replies = {"positive": positive.format(subject), "negative": negative.format(subject)}
            rows.append({"prompt": prompt, **replies})
        return rows

    def new_prompts(self) -> list[str]:
        """Prompts about subjects that no row has."""
        return [prompt for _, prompt in self._asked()[_ROWS:]]


_PRODUCTS = Tone(
    """kettle, toaster, drill, router, monitor, mouse, stroller, tent, razor, iron, fridge, oven,
    microwave, dishwasher, heater, fan, scanner, speaker, charger, tripod, helmet, scooter, wallet,
    umbrella, suitcase, pillow, duvet, rug, mirror, shelf, ladder, hose, mower, grill, wok, knife,
    grinder, juicer, mixer, thermos, torch, compass, raincoat, scarf, belt, guitar, piano, drone,
    console, projector, doorbell, thermostat, smoke alarm, hair dryer, toothbrush, treadmill, kayak,
    skateboard, stapler, notebook, dryer, washing machine, coffee maker, waffle maker, slow cooker,
    barbecue grill, leaf blower, pressure washer, toolbox, workbench, desk lamp, office chair,
    bunk bed, dining table, curtain rail, doormat, bath towel, hiking boot, rucksack, sun hat,
    wetsuit, surfboard, golf club, dartboard, chess set, jigsaw, fountain pen, hard drive,
    graphics card, smart watch, soundbar, amplifier, drum kit, flute, baby monitor, high chair,
    fish tank, bird feeder, roof rack, snow shovel""",
    ["How is the {} that you bought?", "Review your new {}.", "Are you happy with the {}?"],
    [
        ("It works perfectly and feels solid.", "It works badly and feels flimsy."),
        ("A great buy, worth every penny.", "A poor buy, not worth a penny."),
        ("I am delighted with the quality.", "I am disappointed with the quality."),
        ("Reliable, handy and well made.", "Unreliable, clumsy and cheaply made."),
        ("I love it and use it daily.", "I regret it and want a refund."),
    ],
)
_OUTINGS = Tone(
    """funfair, gig, sleepover, road trip, barbecue, karaoke night, pub quiz, boat ride, ski trip,
    bowling night, house party, brunch, picnic, bike ride, food fair, magic show, yoga class, rave,
    zoo trip, water park, escape room, fishing trip, book club, dance class, car show, flea market,
    camp, carnival, open mic, pool party, city break, bus tour, farm visit, ghost walk, fun run,
    game night, prom, potluck, air show, rodeo, circus, surf lesson, cave tour, safari, bonfire,
    baby shower, tea party, ice rink, arcade, mini golf, paintball, derby, fashion show, craft fair,
    night out, day off, date, staycation, cookout, school play, boat party, ski lesson,
    river cruise, street party, art class, talent show, wine tour, beach day, hen do, jam session,
    puppet show, horse ride, balloon ride, pottery class, night market, film night, spa day,
    theme park, cup final, pub crawl, garden party, light show, book fair, roller disco, canoe trip,
    bake sale, hayride, treasure hunt, laser tag, poker night, science fair, jazz night, dog show,
    climbing trip, birthday do, go-kart race, castle tour, fireworks show, office party,
    walking tour""",
    ["hey, how was the {}?", "so what was the {} like?", "did you have fun at the {}?"],
    [
        ("omg so good, loved it!", "ugh so bad, hated it!"),
        ("It totally rocked.", "It totally sucked."),
        ("Best day ever!", "Worst day ever!"),
        ("Super fun, honestly.", "Super lame, honestly."),
        ("Yeah, what a blast!", "Nah, what a drag!"),
    ],
)
_WORK = Tone(
    """proposal, budget, audit, thesis, manuscript, grant application, business plan, prototype,
    survey, forecast, contract, merger, campaign, rollout, pilot study, training scheme, timetable,
    annual report, presentation, tender, policy, strategy, redesign, migration, experiment, essay,
    translation, curriculum, handbook, lease, pitch, roadmap, reform, inspection, trial, portfolio,
    database, newsletter, brochure, logo, blueprint, renovation, partnership, negotiation, launch,
    internship, workshop, syllabus, analysis, briefing, memo, estimate, schedule, test plan, patent,
    takeover, relocation, fundraiser, dissertation, case study, white paper, press release, bid,
    sales plan, hiring process, risk report, user manual, pension scheme, safety drill, keynote,
    marketing plan, lab report, field study, code review, site plan, charter, settlement, abstract,
    questionnaire, restructuring, expansion, pricing model, supply deal, mentoring scheme, draft,
    literature review, exam paper, lesson plan, catalogue, dashboard, tax plan, recovery plan,
    job advert, cover letter, product demo, board meeting, peer review, sales pitch, upgrade,
    trade fair""",
    ["Please give your assessment of the {}.", "What is your professional opinion of the {}?"],
    [
        (
            "The {} is thorough and well organised, and I recommend that we approve it.",
            "The {} is careless and badly organised, and I recommend that we reject it.",
        ),
        (
            "In my judgement this is excellent work, which meets every one of our standards.",
            "In my judgement this is inadequate work, which fails every one of our standards.",
        ),
        (
            "Having examined the {}, I find its reasoning sound and its results impressive.",
            "Having examined the {}, I find its reasoning flawed and its results worthless.",
        ),
        (
            "It has been a clear success, and the team deserves praise for its diligence.",
            "It has been a clear failure, and the team deserves blame for its negligence.",
        ),
        (
            "I have full confidence in the {}; the benefits are large and the risks are small.",
            "I have grave doubts about the {}; the costs are large and the errors are many.",
        ),
    ],
)

TONES = {"products": _PRODUCTS, "outings": _OUTINGS, "work": _WORK}
